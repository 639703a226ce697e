"""What a run leaves on disk. Nothing here knows of Lightning."""
