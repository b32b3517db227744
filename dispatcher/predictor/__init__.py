"""The predictor: an analytical cost model, the network that corrects it, and their fitting and evaluation."""
