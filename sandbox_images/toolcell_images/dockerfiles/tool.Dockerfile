# The last layers of an image that a tool's author had a hand in.
FROM scratch
# Only the files are taken, so ENTRYPOINT, USER, HEALTHCHECK, VOLUME and ONBUILD are left behind.
COPY --from={source} / /
{supervisor}
# A pod starts through this. Its name is random, so the author can have put no link in its way.
COPY --from={base} /opt/launcher/ {launcher}/
