"""Players on the nodes of a Ray cluster, feeding one trainer.

In the trainer's process, ``collector`` asks ``actor_group`` for batches, over the pipe in
``connecting``. At the pipe's far end, ``driver`` calls Ray. On each node, an ``actor``
runs a few players. ``trials`` runs those of ``tune``, through the same driver or without Ray.
"""
