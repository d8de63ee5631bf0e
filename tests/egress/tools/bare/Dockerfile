FROM scratch
COPY root/ /
COPY fetch.sh /fetch.sh
