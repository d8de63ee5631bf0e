# The supervisor, on the root image. A sandbox cannot write bytecode, so it is compiled here.
FROM {parent}
COPY toolcell/ /opt/toolcell/
RUN {compile}
