"""Learns from finished steps and answers how long future work will take.

`cost_fitting` fits the cost model to a replica's measured steps, and `length_calibration` corrects
the length predictor's confidence. `remaining_work` combines a cost model with a predicted length
into the seconds of work that policies rank requests by.
"""
