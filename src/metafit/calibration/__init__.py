"""From a float graph and some photos to the Q/DQ graph that saves most work above a floor."""
