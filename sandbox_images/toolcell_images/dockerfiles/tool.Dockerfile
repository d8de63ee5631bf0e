# The last layers of an image that a tool's author had a hand in.
{start}
COPY --from={supervisor} /opt/toolcell/ /opt/toolcell/
{compile}
# A pod starts through this. Its name is random, so the author can have put no link in its way.
COPY --from={base} /opt/launcher/ {launcher}/
