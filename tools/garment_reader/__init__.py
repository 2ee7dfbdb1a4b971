"""The recipe for the network that finds a garment in its photo and says what kind it is."""
