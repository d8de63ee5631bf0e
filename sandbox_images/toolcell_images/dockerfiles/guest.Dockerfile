# The supervisor, on the root image. A sandbox cannot write bytecode, so it is compiled here.
# Programs expect to write to /var/tmp, and a link keeps that within the limit on /tmp.
FROM {parent}
RUN rm -rf /var/tmp && ln -s /tmp /var/tmp
COPY toolcell/ /opt/toolcell/
RUN {compile}
