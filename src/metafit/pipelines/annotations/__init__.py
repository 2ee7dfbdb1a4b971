"""Finding joints with OpenPose, and labelling clothes and body parts with Graphonomy."""
