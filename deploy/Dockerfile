# From the top of the repository: docker build -f deploy/Dockerfile -t allocprof .
FROM --platform=$BUILDPLATFORM golang:1.27 AS build
# The image's Go may be a patch older than go.mod asks for.
ENV GOTOOLCHAIN=auto
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
ARG TARGETARCH
ARG VERSION=unknown
RUN CGO_ENABLED=0 GOARCH=$TARGETARCH go build -trimpath -ldflags "-X main.version=$VERSION" -o /image/usr/bin/allocprof ./cmd/allocprof \
 && install -D -m 644 internal/hook/inline/liballocprof_$TARGETARCH.so /image/usr/lib/allocprof/liballocprof.so \
 && install -D -m 644 -t /image/etc/ssl/certs /etc/ssl/certs/ca-certificates.crt \
 && install -d -m 1777 /image/var/tmp

FROM scratch
COPY --from=build /image /
EXPOSE 9484
ENTRYPOINT ["/usr/bin/allocprof"]
CMD ["-all", "-listen", ":9484"]
