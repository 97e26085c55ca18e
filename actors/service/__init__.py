"""The coordinator and the keepers as Ray actors, and the client of a live job."""
