"""`use: python_tests`: running code that the model wrote."""
