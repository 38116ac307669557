"""The Single Shot MultiBox Detector."""
