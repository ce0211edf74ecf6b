"""Players on the nodes of a Ray cluster, feeding one learner."""
