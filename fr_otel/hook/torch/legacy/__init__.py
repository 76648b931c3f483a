"""What only torch before 2.14 needs."""
