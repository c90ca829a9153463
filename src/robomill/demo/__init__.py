"""Push-T demonstrations, made on the spot by a scripted expert and saved as a LeRobot dataset."""
