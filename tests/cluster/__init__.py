"""Real Ray: launchers, actors that die, commands and deployment."""
