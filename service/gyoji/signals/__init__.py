"""Signal control logic: programs, safety rules, controllers and timing plans.

The package imports no simulator and does no I/O. `controller.SignalController` is the interface
through which a caller supplies the time, requests and detector readings.
"""
