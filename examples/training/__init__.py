"""The model, the devices and the loss curves of `train.py`."""
