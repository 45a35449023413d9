"""The torch bodies: the definition of each primitive, for any device, float64 and gradients.

Their matrix products run in float64. That keeps the digits that an expanded square cancels, and
puts the result beyond the reach of the caller's TF32 flag and autocast.
"""
