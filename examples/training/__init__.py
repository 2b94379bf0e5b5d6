"""The flags, the model, the devices and the loss curves of `train.py`."""
