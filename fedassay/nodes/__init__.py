"""What runs inside an institution: a site, the validator or the dealer."""
