"""`abreast doctor`: look at every host of a job, try an exchange, and give a fix for each problem.

`facts` and `trial` find out how things are. `findings` judges that, and asks the system nothing.
"""
