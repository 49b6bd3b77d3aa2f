"""The samplers, which decide what step is drawn. `base.pyx` has their interface."""
