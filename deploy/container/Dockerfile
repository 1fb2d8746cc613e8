# `manx proxy` as an OpenWhisk runtime, or as the base of a Knative service. From the top folder:
#   make && docker build -f deploy/container/Dockerfile -t manx/runtime-python build/bin
# For Node.js actions: --build-arg KIND=nodejs:default -t manx/runtime-nodejs
FROM debian:12-slim
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates nodejs python3 \
        python3-redis python3-requests \
        libaccel-config1 libisal2 libsimdjson14 libssl3 libstdc++6 liburing2 libzstd1 \
    && rm -rf /var/lib/apt/lists/*
COPY manx /usr/bin/manx

ARG KIND=python:default
ENV MANX_KIND=$KIND
ENV MANX_LISTEN=0.0.0.0
USER 65534
EXPOSE 8080
ENTRYPOINT ["/usr/bin/manx", "proxy"]
