"""`abreast run --trace`: where did each rank's time go?

A rank only marks the moments at which its activity changes, in a mapped file, so they outlive even
a SIGKILL. Old marks are summed into a fixed number of bins and then overwritten. Once the run is
over, the command reads what is there.
"""
