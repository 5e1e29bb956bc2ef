"""`compare`, and the planning and execution of one comparison."""
