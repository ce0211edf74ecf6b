"""From a pool's steps to transitions and episodes, and the choice of the actions between."""
