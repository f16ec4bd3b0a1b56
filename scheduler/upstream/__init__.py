"""What InferQueue knows of the other servers that it schedules for, which it calls upstreams."""
