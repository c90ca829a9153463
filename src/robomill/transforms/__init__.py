"""What training and inference must do alike to raw observations."""
