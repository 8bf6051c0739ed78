package canonical

import (
	"encoding/hex"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/emptypb"
	"google.golang.org/protobuf/types/known/fieldmaskpb"
	"google.golang.org/protobuf/types/known/structpb"
)

func marshalHex(t *testing.T, message proto.Message) string {
	encoded, err := Marshal(message)
	require.NoError(t, err)
	return hex.EncodeToString(encoded)
}

// newAny returns an Any that holds a Struct whose map entries are encoded in the order of keys.
func newAny(t *testing.T, keys ...string) *anypb.Any {
	wrapper := &anypb.Any{TypeUrl: "x/google.protobuf.Struct"}
	for _, key := range keys {
		entry, err := proto.Marshal(&structpb.Struct{Fields: map[string]*structpb.Value{key: structpb.NewBoolValue(true)}})
		require.NoError(t, err)
		wrapper.Value = append(wrapper.Value, entry...)
	}
	return wrapper
}

func TestEncodingIsStable(t *testing.T) {
	expected := "0a18" + hex.EncodeToString([]byte("x/google.protobuf.Struct")) + "1213" + "0a070a016212022001" + "0a080a02616112022001"
	assert.Equal(t, expected, marshalHex(t, newAny(t, "aa", "b")))
	assert.Equal(t, expected, marshalHex(t, newAny(t, "b", "aa")))
}

func TestOrderOfRepeatedValuesIsKept(t *testing.T) {
	assert.Equal(t, "0a01620a0161", marshalHex(t, &fieldmaskpb.FieldMask{Paths: []string{"b", "a"}}))
}

// During a deployment, an older server sees a new field as an unknown one.
func TestUnknownFieldsEqualKnownOnes(t *testing.T) {
	var unknown emptypb.Empty
	unknown.ProtoReflect().SetUnknown([]byte{2 << 3, 9, 1 << 3, 7})
	assert.Equal(t, marshalHex(t, &durationpb.Duration{Seconds: 7, Nanos: 9}), marshalHex(t, &unknown))
}

func TestOpaqueValueIsKept(t *testing.T) {
	malformed, unregistered, deep := newAny(t, "b", "a"), newAny(t, "b", "a"), newAny(t, "b", "a")
	malformed.Value = slices.Concat(malformed.GetValue(), []byte{0xff})
	unregistered.TypeUrl = "x/unregistered"
	for range maxDepth {
		var err error
		deep, err = anypb.New(deep)
		require.NoError(t, err)
	}
	for _, message := range []*anypb.Any{malformed, unregistered, deep} {
		expected, err := proto.Marshal(message)
		require.NoError(t, err)
		assert.Equal(t, hex.EncodeToString(expected), marshalHex(t, message))
	}
}
