"""What only training needs of its data: to work out an encoding, hold rows out, and shuffle the rest."""
