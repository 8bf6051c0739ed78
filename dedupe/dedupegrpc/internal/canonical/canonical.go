// Package canonical encodes equal protobuf messages as equal bytes.
//
// Hashes of the result are stored in users' databases, so it must never change. The
// deterministic mode of package proto does not promise that, and leaves Any values as they are.
package canonical

import (
	"bytes"
	"cmp"
	"slices"

	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/known/anypb"
)

// maxDepth bounds the recursion. Messages that are nested more deeply are not reordered.
const maxDepth = 100

const anyValueNumber = 2

// Marshal returns the wire encoding of message with its fields sorted by number and its map
// entries sorted by their bytes, also inside each Any of a registered type.
func Marshal(message proto.Message) ([]byte, error) {
	encoded, err := proto.MarshalOptions{AllowPartial: true, Deterministic: true}.Marshal(message)
	if err != nil {
		return nil, err
	}
	return sortRecords(encoded, message.ProtoReflect().Descriptor(), 0), nil
}

// A record is one tag and its value.
type record struct {
	number     protowire.Number
	isMapEntry bool
	encoded    []byte
}

// sortRecords returns the canonical form of encoded, or encoded itself if it is malformed.
func sortRecords(encoded []byte, descriptor protoreflect.MessageDescriptor, depth int) []byte {
	if depth > maxDepth {
		return encoded
	}
	var records []record
	anyValue := findAnyValueDescriptor(encoded, descriptor)
	for rest := encoded; len(rest) > 0; {
		number, wireType, length := protowire.ConsumeField(rest)
		if length < 0 {
			return encoded
		}
		r := record{number: number, encoded: rest[:length]}
		rest = rest[length:]

		var nested protoreflect.MessageDescriptor
		if anyValue != nil && number == anyValueNumber {
			nested = anyValue
		} else if field := descriptor.Fields().ByNumber(number); field != nil {
			nested, r.isMapEntry = field.Message(), field.IsMap()
		}
		if nested != nil && wireType == protowire.BytesType {
			_, _, tagLength := protowire.ConsumeTag(r.encoded)
			value, _ := protowire.ConsumeBytes(r.encoded[tagLength:])
			r.encoded = protowire.AppendBytes(protowire.AppendTag(nil, number, wireType), sortRecords(value, nested, depth+1))
		}
		records = append(records, r)
	}

	slices.SortStableFunc(records, func(a, b record) int {
		if a.number == b.number && a.isMapEntry {
			return bytes.Compare(a.encoded, b.encoded)
		}
		return cmp.Compare(a.number, b.number)
	})
	sorted := make([]byte, 0, len(encoded))
	for _, r := range records {
		sorted = append(sorted, r.encoded...)
	}
	return sorted
}

// findAnyValueDescriptor returns the type of the value in encoded if that is an Any and the type is registered, or nil.
func findAnyValueDescriptor(encoded []byte, descriptor protoreflect.MessageDescriptor) protoreflect.MessageDescriptor {
	if descriptor.FullName() != "google.protobuf.Any" {
		return nil
	}
	var wrapper anypb.Any
	if proto.Unmarshal(encoded, &wrapper) != nil {
		return nil
	}
	valueType, err := protoregistry.GlobalTypes.FindMessageByURL(wrapper.GetTypeUrl())
	if err != nil {
		return nil
	}
	return valueType.Descriptor()
}
