package classify

import (
	"net/http"
	"strings"
)

// HasGRPCStatusOK reports whether a header or a trailer holds gRPC's status OK.
func HasGRPCStatusOK(h http.Header) bool { return getHeader(h, "Grpc-Status") == "0" }

// isRPCEnvelope reports whether a 200 with header h does not show success by itself, because the
// status of a gRPC call or a Connect stream follows in the body or the trailer.
func isRPCEnvelope(h http.Header) bool {
	if getHeader(h, "Grpc-Status") != "" {
		return !HasGRPCStatusOK(h)
	}
	return isStreamingRPCType(getHeader(h, "Content-Type"))
}

// isRPC reports whether the exchange is Connect, gRPC, Twirp or grpc-gateway. These map the code
// resource_exhausted to 429, and also use it for a response that exceeds a size limit after the write.
func isRPC(request, response http.Header) bool {
	contentType := getHeader(request, "Content-Type")
	return getHeader(request, "Connect-Protocol-Version") != "" || getHeader(request, "Twirp-Version") != "" ||
		isStreamingRPCType(contentType) || hasPrefixFold(contentType, "application/proto") ||
		getHeader(response, "Grpc-Metadata-Content-Type") != ""
}

func isStreamingRPCType(contentType string) bool {
	return hasPrefixFold(contentType, "application/grpc") || hasPrefixFold(contentType, "application/connect+")
}

func hasPrefixFold(s, prefix string) bool {
	return strings.EqualFold(s[:min(len(s), len(prefix))], prefix)
}
