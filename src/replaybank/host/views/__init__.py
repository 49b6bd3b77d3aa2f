"""The views, which decide what is read around a step: an n-step sum, a window, a chunk or a new goal."""
