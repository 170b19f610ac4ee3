"""Training with the algorithms of Stable-Baselines3, and importing the models that it saves."""
