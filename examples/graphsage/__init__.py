"""The parts of train_graphsage.py: its settings, its data and its model."""
