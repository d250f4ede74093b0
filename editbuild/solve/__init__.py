"""The method's arithmetic: arrays in, arrays out, the same bytes on any machine."""
