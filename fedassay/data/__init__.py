"""A party's files as they really come, read into checked and encoded records."""
