// Calls the calculate tool twice: by name with JSON, and as its own typed method.
package main

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"flag"
	"fmt"
	"log"
	"net"
	"os"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/encoding/protojson"

	calculatev1 "example.com/client/gen/toolcell/tools/calculate/v1"
	toolcellv1 "example.com/client/gen/toolcell/v1"
)

var (
	address     = flag.String("address", os.Getenv("TOOLCELL_ADDRESS"), "unix:PATH or HOST:PORT")
	ca          = flag.String("ca", "", "PEM file of the CA to trust; default: the system's")
	certificate = flag.String("certificate", "", "PEM file of a client certificate, for mutual TLS")
	key         = flag.String("key", "", "PEM file of that certificate's key")
)

func main() {
	log.SetFlags(0)
	flag.Parse()
	if *address == "" || flag.NArg() != 1 {
		log.Fatal("usage: client -address ADDRESS [-ca FILE] [-certificate FILE -key FILE] EXPRESSION")
	}
	if err := run(flag.Arg(0)); err != nil {
		log.Fatal(err)
	}
}

func run(expression string) error {
	connection, err := dial()
	if err != nil {
		return err
	}
	defer connection.Close()

	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	// From the environment, because other users of the machine can read a flag.
	if token := os.Getenv("TOOLCELL_TOKEN"); token != "" {
		ctx = metadata.AppendToOutgoingContext(ctx, "authorization", "Bearer "+token)
	}
	request := &calculatev1.CalculateRequest{Expression: expression}

	// By name: how the call ended is data, and an error is about the request or the runtime.
	arguments, err := protojson.MarshalOptions{UseProtoNames: true}.Marshal(request)
	if err != nil {
		return err
	}
	reply, err := toolcellv1.NewToolRuntimeClient(connection).Execute(
		ctx, &toolcellv1.ExecuteRequest{Tool: "calculate", ArgumentsJson: string(arguments)})
	if err != nil {
		return err
	}
	fmt.Printf("Execute: %s %s%s\n", reply.Call.Outcome, reply.Call.ResultJson, reply.Call.Error)

	// Typed: any outcome but OK is a gRPC status.
	answer, err := calculatev1.NewCalculatorServiceClient(connection).Calculate(ctx, request)
	if err != nil {
		return err
	}
	fmt.Printf("Calculate: %s\n", answer.Value)
	return nil
}

// dial uses TLS for everything but the local socket, which only its owner can open.
func dial() (*grpc.ClientConn, error) {
	if path := strings.TrimPrefix(*address, "unix:"); path != *address {
		overSocket := func(ctx context.Context, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "unix", path)
		}
		return grpc.Dial("localhost", grpc.WithInsecure(), grpc.WithContextDialer(overSocket))
	}
	config := &tls.Config{MinVersion: tls.VersionTLS12}
	if *ca != "" {
		pem, err := os.ReadFile(*ca)
		if err != nil {
			return nil, err
		}
		config.RootCAs = x509.NewCertPool()
		if !config.RootCAs.AppendCertsFromPEM(pem) {
			return nil, errors.New(*ca + " holds no PEM certificate")
		}
	}
	if *certificate != "" {
		pair, err := tls.LoadX509KeyPair(*certificate, *key)
		if err != nil {
			return nil, err
		}
		config.Certificates = []tls.Certificate{pair}
	}
	return grpc.Dial(*address, grpc.WithTransportCredentials(credentials.NewTLS(config)))
}
