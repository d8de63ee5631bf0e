# The supervisor with a Python, a C library and a loader of its own, for images that have none.
FROM {parent}
COPY gather.py /
RUN ["python3", "-I", "/gather.py", "/opt/toolcell/python"]
