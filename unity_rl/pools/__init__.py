"""Unity players and Gymnasium environments behind one batched interface."""
