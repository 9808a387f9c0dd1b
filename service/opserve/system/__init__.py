"""Sets up logging and reads the limits of the machine, for the server, the workers and the commands."""
