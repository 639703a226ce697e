"""Lightning callbacks. Each says what it needs of its host, so that other projects can use it too."""
