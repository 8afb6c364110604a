"""Graphs once they are traced: calling, inspecting, drawing and saving them."""
