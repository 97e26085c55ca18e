"""TrainerGroup: Ray actors that form the process group and hold the model."""
