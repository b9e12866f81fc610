"""What runs between institutions: the Flower apps and the simulation that hosts them."""
