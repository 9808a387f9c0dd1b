# An image with your own ops. The build context is the folder that holds them:
#   docker build -f docker/custom-ops.Dockerfile -t my-opserve models/ops
FROM opserve AS build
USER root
RUN apt-get update && apt-get install -y --no-install-recommends g++
COPY *.cpp /source/
RUN g++ -std=c++20 -O3 -fopenmp-simd -shared -fPIC \
    -I "$(echo /opt/opserve/lib/*/site-packages/opserve_ops/include)" /source/*.cpp -o /libmy_ops.so

FROM opserve
COPY --from=build /libmy_ops.so /ops/
COPY cube.py /ops/
ENV OPSERVE_OPS=/ops/libmy_ops.so,/ops/cube.py
