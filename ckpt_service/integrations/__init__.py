"""One module for each framework. Only that module imports the framework."""
