"""Learns from finished steps and answers how long future work will take.

`cost_fitting` fits the cost model to a replica's measured steps, and `length_calibration` corrects
the predictor's confidence. `request_work` combines a cost model with a predicted length into the
sizes, in seconds, that policies rank requests by.
"""
