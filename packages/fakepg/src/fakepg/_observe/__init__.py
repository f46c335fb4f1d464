"""What a training job does, as events. `check` and `plan` both subscribe to them.

`events.py` lists the events, and `observer.py` hooks torch to tell of them. `steps.py` says what a
step is, `loads.py` what a load has dropped, and `names.py` what a parameter is called.
"""
