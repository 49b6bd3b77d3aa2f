"""The views, which decide what is read around a step: an n-step sum, a window or a new goal."""
