"""What is fitted or chosen with the model in the loop."""
