"""Stand-ins for Unity's example scenes, and the physics, sensors and player that they share."""
